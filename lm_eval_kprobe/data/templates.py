"""Jinja templates, rendered in a sandbox in which an undefined name is an error."""

from functools import lru_cache

from jinja2 import StrictUndefined, TemplateError, TemplateSyntaxError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lm_eval_kprobe.common import KprobeError

_ENVIRONMENT = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
# Each commonsense task compiles the same sentence templates.
_compile = lru_cache(maxsize=1024)(_ENVIRONMENT.from_string)


class Template:
    """A Jinja template whose errors name `origin`, the place that it came from."""

    def __init__(self, source: str, origin: str) -> None:
        self.origin, self._source = origin, source
        try:
            self._template = _compile(source)
        except TemplateSyntaxError as error:
            raise KprobeError(f"{origin}, line {error.lineno}: {error.message}") from error

    def only_prints(self, variable: str) -> bool:
        """Tell whether the template only prints a variable, with no filter, condition or loop."""
        tree = _ENVIRONMENT.parse(self._source)
        outputs = (part.nodes for part in tree.body if isinstance(part, nodes.Output))
        printed = {id(node) for output in outputs for node in output}
        return all(id(use) in printed for use in tree.find_all(nodes.Name) if use.name == variable)

    def render(self, **variables: object) -> str:
        try:
            return self._template.render(variables)
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise KprobeError(
                f"{self.origin}: {error}. The template can use: {', '.join(variables)}."
            ) from error
