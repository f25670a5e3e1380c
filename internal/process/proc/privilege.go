package proc

import "os"

// Grant is the remedy for an operation that needs these capabilities. Root is not told to use sudo.
func Grant(capabilities string) string {
	if os.Geteuid() == 0 {
		return "grant " + capabilities + ", which root can lack in a container or under a security policy"
	}
	return "run with sudo, or grant " + capabilities
}
