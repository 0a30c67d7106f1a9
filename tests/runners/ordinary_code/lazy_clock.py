ticks = 0


def tick():
    global ticks
    ticks += 1
    return ticks
