"""Every generated file, by its path in the repository."""

from devtools.generate import constants, crds, dashboard, metrics_page, values


def generated_files() -> dict[str, str]:
    files = {f"charts/gpufence/templates/crd-{kind.plural}.yaml": crds.template(kind) for kind in crds.KINDS}
    return files | {
        "charts/gpufence/templates/_constants.tpl": constants.template(),
        "charts/gpufence/values.schema.json": values.schema(),
        "charts/gpufence/files/dashboard.json": dashboard.dashboard(),
        "docs/metrics.md": metrics_page.page(),
    }
