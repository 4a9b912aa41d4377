"""The training report: one HTML page that runs no script and requests nothing."""

from holdall.app.report.contents import Check, Column, Report, Table
from holdall.app.report.page import render

__all__ = ["Check", "Column", "Report", "Table", "render"]
