from hookspecs.testing.suites import PolicySuite


class TestConformance(PolicySuite):
    plugin = "fair_share"
