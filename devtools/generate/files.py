"""Every generated file, by its path in the repository."""

from devtools.generate import crds, values


def generated_files() -> dict[str, str]:
    files = {f"charts/gpufence/templates/crd-{kind.plural}.yaml": crds.template(kind) for kind in crds.KINDS}
    return files | {"charts/gpufence/values.schema.json": values.schema()}
