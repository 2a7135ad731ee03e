"""tensorctl completion."""

from typing import Annotated

from typer import Argument

from tensorctl.wiring import new_app
from tensorctl_engine.core.errors import choose

app = new_app()


@app.command("completion")
def completion(
    shell: Annotated[str, Argument(metavar="bash|zsh|fish", help="The shell to complete in.")],
) -> int:
    """Print the completion script for a shell.

    \b
    Example:
      source <(tensorctl completion bash)
    """
    from pathlib import Path

    name = f"tensorctl.{choose(shell, ('bash', 'zsh', 'fish'), 'shell')}"
    package = Path(__file__).parents[1]
    # A wheel carries the scripts inside the package; a checkout has them beside it.
    folder = package / "completions"
    print(
        ((folder if folder.is_dir() else package.parent / "completions") / name).read_text(), end=""
    )
    return 0
