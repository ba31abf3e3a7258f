"""Conformance suites. A plugin's tests inherit the one for its kind, and name the plugin:

class TestConformance(PolicySuite):
    plugin = "shortest_first"
"""

from hookspecs.testing.suites.connector import ConnectorSuite
from hookspecs.testing.suites.generate import GenerateSuite
from hookspecs.testing.suites.policy import PolicySuite
from hookspecs.testing.suites.worker import WorkerSuite

__all__ = ["ConnectorSuite", "GenerateSuite", "PolicySuite", "WorkerSuite"]
