"""Conformance suites. A plugin's tests inherit the one for its kind, and name the plugin:

class TestConformance(PolicySuite):
    plugin = "shortest_first"
"""

from hookspecs.testing.suites.chat import ChatFormatSuite
from hookspecs.testing.suites.checkpoint import CheckpointSuite
from hookspecs.testing.suites.command import CommandSuite
from hookspecs.testing.suites.connector import ConnectorSuite
from hookspecs.testing.suites.drafter import DrafterSuite
from hookspecs.testing.suites.generate import GenerateSuite
from hookspecs.testing.suites.http import MiddlewareSuite, RouteSuite
from hookspecs.testing.suites.logits import LogitsSuite
from hookspecs.testing.suites.model import ModelSuite
from hookspecs.testing.suites.policy import PolicySuite
from hookspecs.testing.suites.pooler import PoolerSuite
from hookspecs.testing.suites.worker import WorkerSuite

__all__ = [
    "ChatFormatSuite",
    "CheckpointSuite",
    "CommandSuite",
    "ConnectorSuite",
    "DrafterSuite",
    "GenerateSuite",
    "LogitsSuite",
    "MiddlewareSuite",
    "ModelSuite",
    "PolicySuite",
    "PoolerSuite",
    "RouteSuite",
    "WorkerSuite",
]
