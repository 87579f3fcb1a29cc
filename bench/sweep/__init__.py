"""Every public call, at points that vary one factor at a time around 100,000 x 128."""
