"""Everything that knows about Unity players: finding, launching, gRPC and the wire format."""
