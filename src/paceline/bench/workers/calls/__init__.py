"""`paceline bench calls`: the public calls that no other benchmark times, a module for each topic."""
