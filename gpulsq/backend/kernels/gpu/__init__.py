"""The kernels on a GPU: how lanes, loads and launches work around the shared algorithms."""
