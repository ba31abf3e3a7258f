"""A hookhost plugin that adds a command, which lists a server's models."""

from hookspecs import ConfigError, Plugin, hookimpl
from hookspecs.command import Parser
from hookspecs.validation import describe


class ListModels(Plugin):
    """List a server's models."""

    requires_api = (1, 1)

    @hookimpl
    def host_command(self, name: str, argv: list[str]) -> int:
        import httpx  # `host --help` imports this module, so keep that quick.

        parser = Parser(f"host {name}", self.__doc__)
        parser.add_argument("--url", default="http://127.0.0.1:8000", help="The server's address.")
        url = parser.parse(argv).url
        try:
            models = httpx.get(f"{url}/v1/models").raise_for_status().json()["data"]
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConfigError(f"no models from {url}: {describe(error)}") from None
        for model in models:
            print(model["id"])
        return 0
