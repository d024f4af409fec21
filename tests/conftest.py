def pytest_configure(config):
    """xdist's controller runs no test, and would start its workers only after importing torch."""
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("shared_fixtures")
