"""Published methods that `tar-ext compare` offers as baselines."""
