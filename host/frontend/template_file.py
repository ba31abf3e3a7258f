"""`--chat-template`."""

from pathlib import Path

from jinja2 import TemplateSyntaxError

from hookspecs import ConfigError
from host.frontend.tokenizer import Tokenizer


def use_template(tokenizer: Tokenizer, given: str) -> None:
    """`given` is a file, or the template itself."""
    inline = "{{" in given or "{%" in given
    name = "--chat-template" if inline else f"--chat-template {given}"
    try:
        source = given if inline else Path(given).expanduser().read_text("utf-8-sig")
    except UnicodeError:
        raise ConfigError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}; give a file or a Jinja template") from None
    if "messages" not in source:
        raise ConfigError(f"{name} does not use `messages`, so it is no chat template")
    if not inline and source.lstrip().startswith(('{"', "{\n")):
        raise ConfigError(f"{name} is JSON; give a file that holds only the Jinja template")
    tokenizer.pretrained.chat_template = source
    try:
        tokenizer.pretrained.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{name}, line {error.lineno}: {error.message}") from None
    except Exception:  # A template may refuse this conversation, and take others.
        return
