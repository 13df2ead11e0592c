"""Where each traced node came from, for `explain` and `intermediates`."""
