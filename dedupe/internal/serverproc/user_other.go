//go:build !linux

package serverproc

import "syscall"

// PrepareUnprivilegedUser leaves the server to run as the current user, who must not be root.
func PrepareUnprivilegedUser(...string) (*syscall.SysProcAttr, error) { return nil, nil }
