"""The hardware, the processes of a launch, and every trick that suits only a CPU or only a GPU."""
