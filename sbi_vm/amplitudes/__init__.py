"""The analysis that turns events or SDME tables into helicity amplitudes."""
