"""Reading tables and writing results. These know no physics."""
