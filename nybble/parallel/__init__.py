"""The device mesh and the communication over it. With no mesh, each operation is its single-device form."""
