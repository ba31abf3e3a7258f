"""`host new-plugin`."""

from hookspecs import Plugin, hookimpl


class Scaffold(Plugin):
    """Write a new plugin's package."""

    requires_api = (1, 1)

    @hookimpl
    def host_command(self, argv: list[str]) -> int:
        from hookhost_scaffold.command import run

        run(argv)
        return 0
