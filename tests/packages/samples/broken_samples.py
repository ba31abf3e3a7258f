"""Plugins that the loader must refuse."""

from hookspecs import Options, Plugin, hookimpl


class NotAPlugin:
    pass


class NoVersion(Plugin):
    pass


class FromTheFuture(Plugin):
    requires_api = (1, 99)


class Base(Plugin):
    requires_api = (1, 0)


class Misspelt(Base):
    @hookimpl
    def host_worker_inti(self): ...


class Unmarked(Base):
    def host_worker_init(self): ...


class Asynchronous(Base):
    @hookimpl
    async def host_worker_init(self): ...


class KeywordOnly(Base):
    @hookimpl
    def host_worker_init(self, *, worker=None): ...


class WithDefault(Base):
    @hookimpl
    def host_worker_init(self, worker=None): ...


class VarKeywords(Base):
    @hookimpl
    def host_worker_init(self, **kwargs): ...


class WrongArgument(Base):
    @hookimpl
    def host_worker_init(self, engine): ...


class Pushy(Base):
    @hookimpl(tryfirst=True)
    def host_worker_init(self): ...


class TakesPort(Base):
    class Options(Options):
        port: int = 1
