"""Says why members found no place, and which changes could give them one."""
