"""General-purpose utilities. They import no other subpackage of skdtm."""
