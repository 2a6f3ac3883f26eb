"""`dytag doctor`"""

import argparse

from dytag_dist.cli.arguments import add_config_arguments, config_from

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> int:
    from dytag_dist.api.doctor import doctor

    failures = 0
    for finding in doctor(config_from(args)):
        failures += not finding.ok
        node = f"{finding.node}: " if finding.node else ""
        print(f"{'ok' if finding.ok else 'FAIL':<5}{finding.subject:<12}{node}{finding.detail}", flush=True)
    print(f"{failures} check(s) failed." if failures else "All checks passed.")
    return 1 if failures else 0
