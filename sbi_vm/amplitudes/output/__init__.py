"""Writing. In: the fitted bins. Out: tables, `posterior.nc`, the report and HEPData."""
