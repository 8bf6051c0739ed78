package mysql

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strings"

	gomysql "github.com/go-sql-driver/mysql"
)

var schemePattern = regexp.MustCompile(`^[a-zA-Z][a-zA-Z0-9+.-]*://`)

// parseURL parses a URL or a data source name. Its errors never contain the password.
func parseURL(text string) (config *gomysql.Config, err error) {
	text = strings.TrimSpace(text)
	switch scheme := schemePattern.FindString(text); strings.ToLower(scheme) {
	case "mysql://", "mariadb://":
		config, err = convertURL(text)
	case "":
		config, err = parseDSN(text)
	default:
		err = errors.New("the URL does not start with mysql://")
	}
	if err != nil {
		return nil, err
	}
	for name := range config.Params {
		if strings.EqualFold(name, "password") {
			// The driver would send it in a SET statement, which a syntax error quotes.
			return nil, errors.New("the URL has a password parameter: put the password before the host, as in mysql://user:password@host/name")
		}
	}
	return config, nil
}

// convertURL returns the driver's configuration for a mysql:// URL.
func convertURL(text string) (*gomysql.Config, error) {
	parsed, err := url.Parse(text)
	if err != nil || strings.Contains(parsed.EscapedPath()+parsed.RawQuery+parsed.Fragment, "@") {
		// Part of the password would be parsed as the host or the database, which errors contain.
		return nil, errors.New(`the URL is malformed: expected mysql://user:password@host:port/name, with each "@", "/", "?", "#" and "%" in the password percent-encoded`)
	}
	if parsed.Hostname() == "" {
		return nil, errors.New("the URL has no host")
	}
	address := parsed.Host
	if parsed.Port() == "" {
		address = net.JoinHostPort(parsed.Hostname(), "3306")
	}
	name := url.PathEscape(strings.Trim(parsed.Path, "/"))
	config, err := gomysql.ParseDSN("tcp(" + address + ")/" + name + "?" + strings.ReplaceAll(parsed.RawQuery, "/", "%2F"))
	if err != nil {
		return nil, fmt.Errorf("the URL has an invalid parameter: %w", err)
	}
	config.User = parsed.User.Username()
	config.Passwd, _ = parsed.User.Password()
	return config, nil
}

func parseDSN(dsn string) (*gomysql.Config, error) {
	if dsn == "" {
		// The driver would fall back to whatever server is local.
		return nil, errors.New("the URL is empty")
	}
	config, err := gomysql.ParseDSN(dsn)
	if err != nil {
		// The driver's error may quote any part of dsn.
		return nil, errors.New("the data source name is malformed or has an invalid parameter: expected user:password@tcp(host:port)/name")
	}
	return config, nil
}
