"""What every layer needs: errors, checked settings, files, random streams, plug-ins."""
