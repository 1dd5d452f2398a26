"""Every use of torch's private Python API. `probes` checks that each still behaves as this package assumes."""
