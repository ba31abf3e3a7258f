"""The class that every plugin extends."""

from typing import Any, ClassVar

import pluggy

from hookspecs import options

API_VERSION = (1, 1)
"""(major, minor). A minor version only adds."""

hookspec = pluggy.HookspecMarker("host")
hookimpl = pluggy.HookimplMarker("host")


class Plugin:
    """What an entry point in the group `host.plugins` names.

    To load without `--plugins`, list the class in the group `host.claims` too, under the name
    `model_type.TYPE`, `quant_method.METHOD` or `command.NAME`.

    Each process builds its own instance, so `__init__` does no I/O: that belongs in hooks.
    The first line of the docstring is the plugin's summary in `host plugins`.
    """

    requires_api: ClassVar[tuple[int, int]]
    """The lowest `API_VERSION` that the plugin works with."""

    Options: ClassVar[type[options.Options]] = options.Options
    """The plugin's settings. Their checked values are in `self.options`."""

    def __init__(self, options: Any) -> None:
        self.options = options
