"""A pytest plugin: where CI is set, a test that lacks its data or its tool fails, never skips."""

import os

import pytest


def _without_skipping(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing. {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    return report if hasattr(report, "wasxfail") else _without_skipping(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skipping((yield))
