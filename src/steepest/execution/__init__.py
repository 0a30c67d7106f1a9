"""Where runs train: in this process, in local workers or on a cluster, and on which device."""
