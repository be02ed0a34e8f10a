"""Front doors for programs written against other tools. They translate, and compute nothing."""
