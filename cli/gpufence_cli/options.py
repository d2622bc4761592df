"""Flags that several commands share, spelt as kubectl spells them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from typer.core import TyperCommand


def dns_label(name: str | None) -> str | None:
    """A name goes into request paths, so it must be nothing but a name."""
    if name is not None and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise typer.BadParameter("use up to 63 lower-case letters, digits and dashes")
    return name


def dns_name(name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise typer.BadParameter("use lower-case letters, digits, dashes and dots")
    return name


TRAILING = "gpufence.trailing"
Format = Literal["table", "wide", "json", "yaml"]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
Kubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", metavar="FILE", help="Overrides KUBECONFIG.")]
Context = Annotated[str | None, typer.Option("--context", metavar="NAME", help="The kubeconfig context to use.")]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", callback=dns_label, help="Overrides the context's namespace."),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]
# Accepted as kubectl accepts them for things that have no namespace.
IgnoredNamespace = Annotated[str | None, typer.Option("--namespace", "-n", hidden=True)]
IgnoredAllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", hidden=True)]


class Target(NamedTuple):
    """Which cluster, and where in it."""

    kubeconfig: Path | None
    context: str | None
    namespace: str | None = None
    all_namespaces: bool = False


class SeveralValuesCommand(TyperCommand):
    """Reads `-f a b` as `-f a -f b`, which is what a shell makes of `-f *.yaml`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {flag for parameter in self.params if parameter.multiple for flag in parameter.opts}
        spelt_out: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-") and word != "-":
                flag = word.partition("=")[0]
            elif flag in repeatable and spelt_out[-1] != flag:
                spelt_out.append(flag)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


class TrailingWordsCommand(TyperCommand):
    """Keeps what follows `--` apart, so that its first word is never taken for a missing argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[TRAILING] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])
