"""tensorctl completion."""

from pathlib import Path
from typing import Annotated

from tensorctl.options.declare import Argument
from tensorctl_engine.core.errors import choose


def run(
    shell: Annotated[str, Argument(metavar="bash|zsh|fish", help="The shell to complete in.")],
) -> None:
    """Print the completion script for a shell.

    \b
    Example:
      source <(tensorctl completion bash)
    """
    name = f"tensorctl.{choose(shell, ('bash', 'zsh', 'fish'), 'shell')}"
    package = Path(__file__).parents[1]
    # A wheel carries the scripts inside the package; a checkout has them beside it.
    folder = package / "completions"
    print(
        ((folder if folder.is_dir() else package.parent / "completions") / name).read_text(), end=""
    )
