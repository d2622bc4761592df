"""The commands for researchers and admins that reach a cluster."""

from functools import partial
from typing import Annotated

import typer

from gpufence.errors import InputError
from gpufence_cli import options
from gpufence_cli.options import Target

User = Annotated[str | None, typer.Option("--user", metavar="NAME", help="A Kubernetes user name.")]
Model = Annotated[str | None, typer.Option("--model", metavar="NAME", help="One of the project's GPU models.")]


def gpus(
    fits: Annotated[
        str | None, typer.Option(metavar="MEMORY", help="Only those where one unit can get this now.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show again whenever something changes.")] = False,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    _namespace: options.IgnoredNamespace = None,
    _all: options.IgnoredAllNamespaces = False,
) -> None:
    """Show each GPU's health, memory and holders."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.gpus import show_gpus

    raise typer.Exit(on_cluster(Target(kubeconfig, context), partial(show_gpus, fits=fits, watch=watch, output=output)))


def pods(
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Only this project's, in any namespace.")] = None,
    user: User = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show GPU pods, granted against used."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.pods import show_pods

    target = Target(kubeconfig, context, namespace, all_namespaces)
    on_cluster(target, partial(show_pods, target=target, project=project, user=user, output=output))


def queue(
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="This project's, and not the namespace's.")
    ] = None,
    user: User = None,
    model: Model = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show the pods that wait for quota, in their order."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.queue import show_queue

    target = Target(kubeconfig, context, namespace, all_namespaces)
    on_cluster(target, partial(show_queue, target=target, project=project, user=user, model=model, output=output))


def release(kubeconfig: options.Kubeconfig = None, context: options.Context = None) -> None:
    """Release every waiting pod, after a rollback or with admission switched off."""
    from gpufence.text import counted
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.release import switch_off_and_release

    typer.echo(f"Released {counted(on_cluster(Target(kubeconfig, context), switch_off_and_release), 'pod')}.")


def projects(
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    _all: options.IgnoredAllNamespaces = False,
) -> None:
    """Show each project's use against its quota."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.projects import show_projects

    on_cluster(Target(kubeconfig, context), partial(show_projects, namespace=namespace, output=output))


def available(
    user: User = None,
    model: Model = None,
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show the largest pod that could start now."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.views.available import show_available

    raise typer.Exit(
        on_cluster(
            Target(kubeconfig, context, namespace), partial(show_available, user=user, model=model, output=output)
        )
    )


def run(
    invocation: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", callback=options.dns_name, help="The pod's name.")
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="IMAGE", help="The container image.")] = None,
    gpus: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many. Several, with no amounts, are whole GPUs.")
    ] = 1,
    mig: Annotated[str | None, typer.Option(metavar="PROFILE", help="MIG instances, such as 1g.10gb.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="AMOUNT", help="GPU memory, such as 4Gi.")] = None,
    threads: Annotated[str | None, typer.Option(metavar="PERCENT", help="Of the GPU's threads, such as 25.")] = None,
    exclusive: Annotated[bool, typer.Option("--exclusive", help="Whole GPUs, without limits.")] = False,
    resource: Annotated[str, typer.Option(metavar="NAME", help="Where GPUs have another name.")] = "nvidia.com/gpu",
    model: Model = None,
    preemptible: Annotated[bool, typer.Option("--preemptible", help="It may borrow quota, and be evicted.")] = False,
    priority_class: Annotated[
        str | None, typer.Option(metavar="NAME", callback=options.dns_name, help="A PriorityClass.")
    ] = None,
    guided: Annotated[bool, typer.Option("--guided", help="Ask, instead of taking flags.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Get the verdict, and create nothing.")] = False,
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Create a GPU pod. What follows -- is its command."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.run import Request, create_pod

    target = Target(kubeconfig, context, namespace)
    request = Request(
        name=name or "",
        image=image or "",
        command=invocation.meta[options.TRAILING],
        gpus=gpus,
        mig=mig,
        memory=memory,
        threads=threads,
        exclusive=exclusive,
        resource=resource,
        model=model,
        preemptible=preemptible,
        priority_class=priority_class,
    )
    request.check()
    if guided:
        from gpufence_cli.guided import ask_for

        request = ask_for(request, target, dry_run=dry_run)
    elif not name or not image:
        raise InputError("give a NAME and --image, or --guided to be asked")
    on_cluster(target, partial(create_pod, request=request, dry_run=dry_run, output=output))


def doctor(
    probe: Annotated[
        bool, typer.Option("--probe", help="Also run `gpufence probe` as a pod on each idle MPS node.")
    ] = False,
    namespace: options.Namespace = None,
    output: options.Output = "table",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    _all: options.IgnoredAllNamespaces = False,
) -> None:
    """Check the installation, with a fix for each problem."""
    from gpufence_cli.cluster import on_cluster
    from gpufence_cli.doctor.command import run_doctor

    raise typer.Exit(
        on_cluster(Target(kubeconfig, context, namespace), partial(run_doctor, probe=probe, output=output))
    )
