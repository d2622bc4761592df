"""What `gpufence probe` prints."""

from dataclasses import asdict

from pydantic.alias_generators import to_camel

from gpufence.quantities import format_mib
from gpufence_agent.probe import Report
from gpufence_cli.failures import REFUSED
from gpufence_cli.options import Format
from gpufence_cli.rendering import is_for_programs, print_document, say


def print_report(report: Report, output: Format) -> int:
    if is_for_programs(output):
        print_document(
            {to_camel(name): value for name, value in asdict(report).items()} | {"problems": report.problems}, output
        )
        return REFUSED if report.problems else 0
    say(f"GPU: {report.device}")
    say("MPS: " + {True: "in effect", False: "not in effect", None: "this driver cannot say"}[report.mps])
    threads = f", at a thread percentage of {report.thread_percentage}" if report.thread_percentage else ""
    say(f"Multiprocessors: {report.multiprocessors}{threads}")
    for mib, side, allocated in (
        (report.under_mib, "under", report.under_allocated),
        (report.over_mib, "over", report.over_allocated),
    ):
        if report.cap_mib:
            outcome = "allocated" if allocated else "refused"
            say(f"{format_mib(mib)}, {side} the cap of {format_mib(report.cap_mib)}: {outcome}")
    if report.hard_limit_mib and not report.each_process_mib:
        say("The hard limit is too small to try with two processes. That takes about 2Gi.")
    elif report.first_allocated:
        outcome = "both allocated" if report.second_allocated else "the second was refused"
        say(f"Two processes of {format_mib(report.each_process_mib)}, together over the hard limit: {outcome}")
    say(
        f"The cap does not hold: {'; '.join(report.problems)}." if report.problems else "The cap holds.",
        colour="red" if report.problems else "green",
    )
    return REFUSED if report.problems else 0
