"""Running cases in other processes, so that none can spoil another or take the command down."""
