"""One file for each family of cases. Contenders import their own libraries, so no peer loads another's."""
