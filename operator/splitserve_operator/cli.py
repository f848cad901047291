"""The `splitserve` command. Each subcommand imports its own code, so that `--help` is quick."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from splitserve.errors import StartupError
from splitserve.version import __version__
from splitserve_operator.settings import PRIVILEGES, Settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# These commands parse their own flags, --help included.
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


class Accelerator(StrEnum):
    gpu = "gpu"
    cpu = "cpu"


File = Annotated[str, typer.Option("--file", "-f", help="YAML or JSON with an InferenceService; - is standard input.")]
RuntimeImage = Annotated[str, typer.Option(help="The image of a service that names none.")]
DefaultAccelerator = Annotated[Accelerator, typer.Option(help="The accelerator of a service that names none.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: that of the kubeconfig.")]
AllowedHostPaths = Annotated[
    list[str] | None,
    typer.Option("--allow-host-path", help="A folder of the nodes that services may mount. Repeatable."),
]
Allowed = Annotated[
    list[str] | None, typer.Option("--allow", help=f"What else services may use: {PRIVILEGES}. Repeatable.")
]


def _settings(
    runtime_image: str, accelerator: Accelerator, host_paths: list[str] | None, allowed: list[str] | None
) -> Settings:
    return Settings(runtime_image, accelerator.value, tuple(host_paths or ()), tuple(allowed or ()))


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def splitserve(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Serve language models, with prefill and decode on separate workers."""


@app.command(context_settings=_PASS_THROUGH)
def serve(context: typer.Context) -> None:
    """Run one server, or one prefill or decode worker."""
    from splitserve.launch.serve import main

    raise typer.Exit(main(context.args))


@app.command(context_settings=_PASS_THROUGH)
def router(context: typer.Context) -> None:
    """Run a router in front of workers."""
    from splitserve.launch.router import main

    raise typer.Exit(main(context.args))


@app.command(context_settings=_PASS_THROUGH)
def bench(context: typer.Context) -> None:
    """Measure throughput and latency."""
    from splitserve.bench.command import main

    raise typer.Exit(main(context.args))


@app.command(context_settings=_PASS_THROUGH)
def calibrate(context: typer.Context) -> None:
    """Write a model's channel file for double sparsity."""
    from splitserve.launch.calibrate import main

    raise typer.Exit(main(context.args))


@app.command(context_settings=_PASS_THROUGH)
def train_draft(context: typer.Context) -> None:
    """Train an EAGLE-3 draft head for a model."""
    from splitserve.training.command import main

    raise typer.Exit(main(context.args))


@app.command()
def up(
    file: File,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The router's port. 0 takes any free one.")] = 30000,
    name: Annotated[str | None, typer.Option(help="Which service to run, if the file has several.")] = None,
    ask: Annotated[str | None, typer.Option(help="A question to ask once the service is ready.")] = None,
) -> None:
    """Run an InferenceService as local processes, until Ctrl-C."""
    from splitserve_operator.local.up import up

    up(file, name=name, port=port, question=ask)


@app.command()
def render(
    file: File,
    runtime_image: RuntimeImage = Settings.runtime_image,
    accelerator: DefaultAccelerator = Accelerator.gpu,
    allowed_host_paths: AllowedHostPaths = None,
    allowed: Allowed = None,
) -> None:
    """Print the objects that the operator would create."""
    from splitserve_operator.local.render import render
    from splitserve_operator.resource.files import read_services

    settings = _settings(runtime_image, accelerator, allowed_host_paths, allowed)
    sys.stdout.write(render(read_services(file, settings), settings))


@app.command()
def plan(
    file: File,
    old_file: Annotated[str, typer.Option("--from", help="The file as it is applied now. It may be empty.")],
    runtime_image: RuntimeImage = Settings.runtime_image,
    accelerator: DefaultAccelerator = Accelerator.gpu,
    allowed_host_paths: AllowedHostPaths = None,
    allowed: Allowed = None,
) -> None:
    """Print what an edit will restart, and the peak number of GPUs."""
    from splitserve_operator.inspection.preview import preview
    from splitserve_operator.resource.files import read_services

    if file == old_file == "-":
        raise StartupError("only one of --file and --from can be standard input")
    settings = _settings(runtime_image, accelerator, allowed_host_paths, allowed)
    old = read_services(old_file, settings, may_be_empty=True)
    sys.stdout.write(preview(old, read_services(file, settings, may_be_empty=bool(old)), settings))


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="Default: every service in the namespace.")] = None,
    namespace: Namespace = None,
) -> None:
    """Print how services are doing. Exits with 1 unless all are Ready."""
    from splitserve_operator.controller.api import Api, current_namespace
    from splitserve_operator.inspection.status import find_services, is_ready, read_status

    api = Api()
    resources = find_services(api, namespace or current_namespace(), name)
    sys.stdout.write("\n".join(read_status(api, resource) for resource in resources))
    raise typer.Exit(int(not all(map(is_ready, resources))))


@app.command()
def report(
    name: Annotated[str, typer.Argument(help="The service.")],
    namespace: Namespace = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: NAME-report.tar.gz.")] = None,
) -> None:
    """Write a support bundle: a service's objects, events and logs, with no secret."""
    from splitserve_operator.controller.api import Api, current_namespace
    from splitserve_operator.inspection.report import write_report
    from splitserve_operator.inspection.status import find_services

    api, output = Api(), output or Path(f"{name}-report.tar.gz")
    (resource,) = find_services(api, namespace or current_namespace(), name)
    write_report(api, resource, output)
    print(f"Wrote {output}")


@app.command()
def operator(
    runtime_image: RuntimeImage,
    lease_namespace: Annotated[str, typer.Option(help="Where the Lease is that lets one operator act at a time.")],
    accelerator: DefaultAccelerator = Accelerator.gpu,
    allowed_host_paths: AllowedHostPaths = None,
    allowed: Allowed = None,
    resync_seconds: Annotated[float, typer.Option(min=1, help="How often every service is checked anyway.")] = 60,
    health_url: Annotated[str | None, typer.Option(help="Where to answer probes: http://HOST:PORT/PATH.")] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Where to serve /metrics.")] = None,
    namespaces: Annotated[
        list[str] | None, typer.Option("--namespace", help="One to watch. Repeatable. Default: all.")
    ] = None,
) -> None:
    """Run the Kubernetes operator."""
    from splitserve_operator.controller.process import ProcessOptions, run_operator

    settings = _settings(runtime_image, accelerator, allowed_host_paths, allowed)
    run_operator(
        settings, ProcessOptions(lease_namespace, tuple(namespaces or ()), resync_seconds, health_url, metrics_port)
    )


def main() -> None:
    try:
        app(prog_name="splitserve")
    except StartupError as error:
        sys.exit(f"error: {error}")
