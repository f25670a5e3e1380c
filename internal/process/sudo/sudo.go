// Package sudo identifies the user who ran allocprof through sudo.
package sudo

import (
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Caller returns the user who ran allocprof through sudo, or nil.
func Caller() *syscall.Credential {
	uid, uidErr := strconv.ParseUint(os.Getenv("SUDO_UID"), 10, 32)
	gid, gidErr := strconv.ParseUint(os.Getenv("SUDO_GID"), 10, 32)
	if uidErr != nil || gidErr != nil || uid == 0 || os.Geteuid() != 0 {
		return nil
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}

// Identity returns the credentials and the environment for a command: the caller's, under sudo.
func Identity() (*syscall.Credential, []string) {
	caller, env := Caller(), os.Environ()
	if caller == nil {
		return nil, env
	}
	account, err := user.LookupId(strconv.Itoa(int(caller.Uid)))
	if err != nil {
		return caller, env // not in /etc/passwd, which is all that a static binary can read
	}
	groups, _ := account.GroupIds()
	for _, group := range groups {
		if gid, err := strconv.ParseUint(group, 10, 32); err == nil {
			caller.Groups = append(caller.Groups, uint32(gid))
		}
	}
	for name, value := range map[string]string{"HOME": account.HomeDir, "USER": account.Username, "LOGNAME": account.Username} {
		env = slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
		env = append(env, name+"="+value)
	}
	return caller, env
}
