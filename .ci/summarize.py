"""Counts the test cases that .ci/run's steps ran, and exits with 1 if anything failed.

Usage: summarize.py REPORT_FOLDER STEP...
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def junit_reports(stem: Path) -> Iterator[Path]:
    """Yields pytest's report, or those that Bazel's event log names."""
    yield from stem.parent.glob(f"{stem.name}.xml")
    for log in stem.parent.glob(f"{stem.name}.json"):
        for line in log.read_text().splitlines():
            for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
                if output["name"] == "test.xml":
                    yield Path(unquote(urlparse(output["uri"]).path))


def count_cases(stem: Path) -> tuple[int, int]:
    passed = failed = 0
    for report in junit_reports(stem):
        for case in ElementTree.parse(report).iter("testcase"):
            outcomes = {child.tag for child in case}
            if outcomes & {"failure", "error"}:
                failed += 1
            elif "skipped" not in outcomes and case.get("status") != "notrun":
                passed += 1
    return passed, failed


def main() -> int:
    total_passed = total_failed = 0
    print("==== summary")
    for step in sys.argv[2:]:
        stem = Path(sys.argv[1], step)
        status, seconds = map(int, stem.with_suffix(".status").read_text().split())
        passed, failed = count_cases(stem)
        # A step with no cases, such as lint, counts as one. So does a failure outside any case.
        if status != 0:
            failed = max(failed, 1)
        else:
            passed = max(passed, 1)
        verdict = "FAILED" if failed else "ok"
        print(f"{step:8}{verdict:8}{passed:6} of {passed + failed:<6}{seconds:5} s")
        total_passed += passed
        total_failed += failed
    print(f"{total_passed} passed, {total_failed} failed")
    return 1 if total_failed else 0


if __name__ == "__main__":
    sys.exit(main())
