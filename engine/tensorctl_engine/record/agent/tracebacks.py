"""Keeping the recorder out of the program's tracebacks."""


def hide_this_frame(error: BaseException) -> None:
    """For a handler that then re-raises with a bare `raise`."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
