//go:build linux

package proxies

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// A program describes how to run a proxy. Its configuration uses the defaults, except for paths and
// short timeouts.
type program struct {
	name         string
	args         []string // relative to the directory that contains proxy.conf
	reloadSignal syscall.Signal
	config       string // a text/template, executed with a *proxy
}

var nginx = program{
	name:         "nginx",
	args:         []string{"-p", ".", "-e", "stderr", "-c", "proxy.conf"},
	reloadSignal: syscall.SIGHUP,
	config: `
daemon off;
{{if .AsRoot}}user root; # otherwise the workers cannot access the directory{{end}}
pid {{.Dir}}/nginx.pid;
events {}
http {
	access_log off;
	client_body_temp_path {{.Dir}}/body;
	proxy_temp_path {{.Dir}}/proxy;
	fastcgi_temp_path {{.Dir}}/fastcgi;
	scgi_temp_path {{.Dir}}/scgi;
	uwsgi_temp_path {{.Dir}}/uwsgi;
	upstream backend {
		server unix:{{.Socket}};
		keepalive 32;
	}
	server {
		listen {{.Addr}} ssl http2;
		ssl_certificate {{.Dir}}/tls.pem;
		ssl_certificate_key {{.Dir}}/tls.pem;
		add_header Generation {{.Generation}} always;
		location / {
			proxy_pass http://backend;
			proxy_http_version 1.1;
			proxy_set_header Connection "";
			proxy_read_timeout 200ms;
		}
		location = /download {
			root {{.Dir}};
		}
	}
}
`,
}

var haproxy = program{
	name:         "haproxy",
	args:         []string{"-W", "-db", "-f", "proxy.conf"},
	reloadSignal: syscall.SIGUSR2,
	config: `
global
	maxconn 256 # otherwise table sizes follow the open file limit
defaults
	mode http
	timeout client 30s
	timeout connect 50ms
	timeout server 200ms
listen api
	bind {{.Addr}} ssl crt {{.Dir}}/tls.pem alpn h2,http/1.1
	http-response set-header Generation {{.Generation}}
	server backend unix@{{.Socket}}
`,
}

// findExecutable returns the program's path. If it is not installed, the test is skipped or fails.
func (p program) findExecutable(t *testing.T) string {
	t.Helper()
	for _, name := range []string{p.name, filepath.Join("/usr/sbin", p.name)} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	if os.Getenv("IDEM_REQUIRE_PROXIES") == "1" {
		t.Fatalf("%s is not installed, and IDEM_REQUIRE_PROXIES is set", p.name)
	}
	t.Skipf("%s is not installed", p.name)
	return ""
}
