"""Costs: memory is measured once per distinct op and cached; time is modelled."""
