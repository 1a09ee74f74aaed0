def pytest_addoption(parser):
    parser.addoption("--toy", action="store_true", help="run the benchmarks at tiny sizes")
