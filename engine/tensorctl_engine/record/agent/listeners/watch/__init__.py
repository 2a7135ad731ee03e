"""The listener of `watch`, which stops a program at the first NaN or infinity that does harm."""

from .watcher import Watcher

LISTENER = Watcher
