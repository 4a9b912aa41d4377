"""CPU kernels. They see addresses and sizes: the caller answers for each buffer's type and extent."""
