"""Jinja templates, rendered in a sandbox in which an undefined name is an error."""

from jinja2 import StrictUndefined, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lm_eval_kprobe.common import KprobeError

_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Template:
    def __init__(self, source: str, origin: str) -> None:
        self.origin = origin
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except TemplateSyntaxError as error:
            raise KprobeError(f"{origin}, line {error.lineno}: {error.message}") from error

    def render(self, **variables: object) -> str:
        try:
            return self._template.render(variables)
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise KprobeError(
                f"{self.origin}: {error}. The template can use: {', '.join(variables)}."
            ) from error
