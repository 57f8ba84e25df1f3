"""Stand-ins for job operators, which create Jobs, StatefulSets and pods in the real ones' order.

They read and write plain manifests, so the simulator and a real API server can both drive them.
"""
