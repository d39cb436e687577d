"""Tables of cases and the accuracy rule, which `tilewright check` and the tests share."""
