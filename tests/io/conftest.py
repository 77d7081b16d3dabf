from download_fixtures import restrict_downloads_to_loopback, server  # noqa: F401
