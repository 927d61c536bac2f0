"""Plain Python that everything uses: argument checks, sizes, files and optional packages."""
